"""What the back ends written in torch share."""
