# https://huggingface.co/google/vit-base-patch16-224
source: google/vit-base-patch16-224
revision: main
