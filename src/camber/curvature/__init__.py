"""Matrix-free curvature operators, and Hessians of a loss that is already computed."""
