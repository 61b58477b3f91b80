"""What is behind `ddpl.resume`. Only this package imports PyTorch."""
