"""One file for each family of models. Only these read timm's attributes."""
