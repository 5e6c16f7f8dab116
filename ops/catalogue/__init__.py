"""The built-in ops, one module for each family. Importing a module registers its ops."""
