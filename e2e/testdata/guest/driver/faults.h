// The ioctls of the stand-in driver, and the ways in which it can keep a thread.
enum { ALLOCATE = 0x4601, FAULT_NOW, FAULT_ON_RELEASE };
enum { SLOW = 1, UNTIL_RESET, FOR_GOOD, SPIN };

#define GPUS 2
