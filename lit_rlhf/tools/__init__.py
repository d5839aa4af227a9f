"""Tools and environments as they are written for TRL, and the calls that a policy makes to them."""
