# One id for each character of the training split.
kind: char
unknown: false  # true gives other characters one shared id, rather than refusing them
