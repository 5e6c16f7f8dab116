# ResNet-18 for ImageNet: arXiv:1512.03385, table 1.
defaults: [resnet, _self_]

image_size: 224
width: 64
depths: [2, 2, 2, 2]
stem: 7
classes: 1000
