"""The scripts that draw the plots in docs/images."""
