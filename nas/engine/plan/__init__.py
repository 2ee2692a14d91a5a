"""Checking a spec against plug-ins, data and hardware, and working out its defaults."""
