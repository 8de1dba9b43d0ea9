// Package structure has only tests. They hold the rules of docs/architecture.md that the compiler cannot.
package structure
