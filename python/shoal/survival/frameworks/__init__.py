"""Protects unchanged programs of Hugging Face's Trainer, TRL and Lightning, under SHOAL_PROTECT=1."""
