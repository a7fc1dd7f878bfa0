"""Speculative decoding: drafters propose tokens, and the speculator picks those worth verifying.

The drafters are `ngram.py`, `draft_model.py` and `mtp.py`. A new one implements the protocol in
`drafter.py`, and is chosen in `make_speculator`.
"""
