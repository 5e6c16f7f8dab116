"""How a graph runs. A backend's framework is imported only when that backend is opened."""
