# Builds the stand-ins in the working directory, against the headers of NVIDIA's wheels.
# Usage: make -f SOURCE/Makefile SOURCE=this/directory NVIDIA=site-packages/nvidia

VPATH := $(SOURCE)
INCLUDES := $(foreach wheel,cu13 cudnn nccl,-isystem $(NVIDIA)/$(wheel)/include)
# A fortified longjmp refuses to go from one fibre's stack to another.
CXXFLAGS := -std=c++20 -O3 -march=native -ffp-contract=off -fPIC -fno-semantic-interposition -Wall -Wextra -Werror -Wno-deprecated-declarations -U_FORTIFY_SOURCE $(INCLUDES)
LINK = $(CXX) -shared -Wl,-soname,$@,-rpath,'$$ORIGIN',--no-undefined $^ -o $@

all: libcuda.so.1 libcublas.so.13 libcublas.so.12 libcudnn.so.9 libnccl.so.2 libnvrtc.so.13 libnvrtc.so.12 misuse race_check planner/libcudnn.so.9
	mkdir -p -m 777 modules
	cp -u $(addprefix $(SOURCE)/,compile-module kernel_prelude.hpp kernel_table.hpp numbers.hpp) .

libcuda.so.1: device.o kernels.o memory.o queue.o streams.o
	$(LINK)

libcublas.so.%: cublas.cpp libcuda.so.1
	$(LINK) $(CXXFLAGS) -DMAJOR=$*

libcudnn.so.9: cudnn_convolution.o cudnn_descriptors.o libcuda.so.1
	$(LINK)

planner/libcudnn.so.9: cudnn_planner.cpp libcuda.so.1
	mkdir -p planner
	$(CXX) -shared $^ -o $@ $(CXXFLAGS) -DREAL_LIBRARY='"$(NVIDIA)/cudnn/lib/libcudnn_graph.so.9"'

libnccl.so.2: nccl.o libcuda.so.1
	$(LINK)

# The real ones are copied, so that any user of a test cluster can read them.
libnvrtc.so.%: nvrtc.cpp libcuda.so.1
	mkdir -p real
	cp $(wildcard $(NVIDIA)/*/lib/libnvrtc.so.$* $(NVIDIA)/*/lib/libnvrtc-builtins.so.$*.*) real
	$(LINK) $(CXXFLAGS) -DREAL_LIBRARY='"$(CURDIR)/real/$@"'

misuse: misuse.o libcuda.so.1 libcublas.so.13 libnccl.so.2 libnvrtc.so.13
	$(CXX) -Wl,-rpath,'$$ORIGIN' $^ -o $@

race_check: race_check.cpp
	$(CXX) $(CXXFLAGS) -DTHREADED -fsanitize=thread -rdynamic $^ -o $@
