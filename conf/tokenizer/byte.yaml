# One id for each byte of UTF-8.
kind: byte
