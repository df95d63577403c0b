"""What the plots of several methods share."""
