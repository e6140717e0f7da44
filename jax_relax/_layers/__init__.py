"""What the NNX and Linen modules share. Nothing here imports Flax."""
