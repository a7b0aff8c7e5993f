"""Linear networks, Adaline and Madaline as scikit-learn estimators."""
