"""The REST API and the dashboard, over the same backend that the commands use."""
