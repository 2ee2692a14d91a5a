"""`nas doctor`. As `python -m nas.doctor`, it needs only PyTorch and NumPy, and no installation."""
