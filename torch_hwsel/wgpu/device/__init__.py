"""What makes an adapter a torch device: its tensors, `torch.wgpu`, generators and autocast."""
