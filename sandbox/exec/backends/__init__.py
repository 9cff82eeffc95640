"""The sandbox backends. Each one turns a policy into the means to enforce it."""
