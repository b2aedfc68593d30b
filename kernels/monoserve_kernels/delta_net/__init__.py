"""The gated delta net: a short convolution, a recurrence whose state lies in the KV pool, and a gated norm."""
