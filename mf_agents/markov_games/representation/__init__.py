"""Learning a decoder of observations from the rewards and next observations that follow them."""
