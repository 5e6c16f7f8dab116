"""From a manifest to a plan to artifacts."""
