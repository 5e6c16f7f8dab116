# https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2
source: sentence-transformers/all-MiniLM-L6-v2
revision: main
