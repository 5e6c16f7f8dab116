"""The same training as people write it without Plait. Each module is a script."""
