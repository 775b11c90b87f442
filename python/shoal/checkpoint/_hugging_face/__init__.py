"""What transformers and PEFT mean by their files. These modules import neither until they meet one of their models."""
