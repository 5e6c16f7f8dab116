"""Steps that change a model, and the record of those changes that its type keeps."""
