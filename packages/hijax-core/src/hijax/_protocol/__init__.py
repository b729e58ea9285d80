"""What can be learnt of any type through its methods, without knowing its class."""
