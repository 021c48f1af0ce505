"""Which training samples caused a prediction. Only `pytorch` touches a model or its graph."""
