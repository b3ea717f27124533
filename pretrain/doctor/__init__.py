"""The checks of `pretrain doctor --train`, which prove an installation by training on its devices."""
