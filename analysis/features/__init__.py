"""Reading sparse autoencoders (SAEs), and storing the features that they find in each token."""
