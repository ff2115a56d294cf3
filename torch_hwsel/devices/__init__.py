"""Which device to run on: facts, their discovery, the policy, claims, and the calls that join them."""
