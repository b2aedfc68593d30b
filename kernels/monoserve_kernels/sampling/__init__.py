"""From logits to tokens: penalties, grammar masks, sampling, logprobs, and drafting and verifying tokens."""
