# ViT-B/16 for ImageNet: arXiv:2010.11929, table 1.
defaults: [vit, _self_]

image_size: 224
patch: 16
layers: 12
heads: 12
width: 768
classes: 1000
