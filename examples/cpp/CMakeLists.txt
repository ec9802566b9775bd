# cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(lowtide_examples CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(lowtide 0.1 REQUIRED)

add_executable(cameras cameras.cpp)
target_link_libraries(cameras PRIVATE lowtide::lowtide)

add_executable(frames frames.cpp)
target_link_libraries(frames PRIVATE lowtide::lowtide ${CMAKE_DL_LIBS})

add_executable(reload reload.cpp)
target_link_libraries(reload PRIVATE lowtide::lowtide)
