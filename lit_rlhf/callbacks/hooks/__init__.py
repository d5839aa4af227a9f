"""The ways in which a callback reaches its host: metrics in; coefficients, rates, weights and events out."""
