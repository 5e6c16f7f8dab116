"""What a model will cost to train or to run, known before anything is launched."""
