"""`ddpl adopt`: finds a script's training loops by running it, and changes them to `ddpl.resume`'s."""
