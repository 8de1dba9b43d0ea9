// Package hardware checks quench on a real NVIDIA GPU. Its tests have the build tag "hardware".
package hardware
