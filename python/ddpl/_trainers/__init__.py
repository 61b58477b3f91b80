"""What the callbacks add to Lightning's and Hugging Face's own checkpoints, so that a resume is exact."""

# The distribution of Lightning whose trainer `--auto-resume` has met.
lightning_in_use = ""
