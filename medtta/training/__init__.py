"""What happens where the training data is: training, calibration and tuning."""
