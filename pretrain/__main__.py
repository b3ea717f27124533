from pretrain.main import run

run()
