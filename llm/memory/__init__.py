"""What a model will take, and who has been promised the memory of each device."""
