# Built by run.sh, against an installed prefix.
cmake_minimum_required(VERSION 3.16)
project(lowtide_tests C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
# So that warnings in lowtide's headers show.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Werror)
include_directories(../../../examples/cpp)

find_package(lowtide REQUIRED)

foreach(source c_api.c c_errors.c c_feeds.c cpp_api.cpp feeds.cpp allocations.cpp gpu.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE lowtide::lowtide -pthread -lm ${CMAKE_DL_LIBS})
endforeach()

# A read of freed memory seldom fails by itself.
add_executable(lifetimes lifetimes.cpp)
target_compile_options(lifetimes PRIVATE -fsanitize=address)
target_link_libraries(lifetimes PRIVATE lowtide::lowtide -fsanitize=address -pthread -lm)

add_executable(unload unload.cpp)
target_include_directories(unload PRIVATE $<TARGET_PROPERTY:lowtide::lowtide,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(unload PRIVATE ${CMAKE_DL_LIBS})

if(TARGET lowtide::static)
  add_executable(c_api_static c_api.c)
  target_link_libraries(c_api_static PRIVATE lowtide::static)
endif()
