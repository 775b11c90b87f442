"""What torch's own functions are made to do with shards. `shoal._torch.patches` lists each change."""
