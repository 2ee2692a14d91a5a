"""The devices that models are trained and timed on."""
