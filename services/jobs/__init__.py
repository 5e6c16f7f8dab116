"""Launches as Ray jobs: what is sent, the client that sends it, and what the job does first."""
