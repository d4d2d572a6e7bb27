"""What Python loads at start-up. It runs a venv's .pth files twice, but a module only once."""

import vllm_images_cpu
import vllm_images_guards
import vllm_images_kernels
import vllm_images_replicas
import vllm_images_retry
import vllm_images_start

vllm_images_retry.install()  # first, since it keeps the variables as they were given
vllm_images_cpu.install()
vllm_images_guards.install()
vllm_images_kernels.install()
vllm_images_replicas.install()
vllm_images_start.install()
