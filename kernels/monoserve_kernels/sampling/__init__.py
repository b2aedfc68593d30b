"""Turns logits into tokens: penalties, grammar masks, sampling, logprobs, and drafting and verifying tokens."""
