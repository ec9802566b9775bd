// For the tests in C++.
#pragma once

#include <exception>
#include <string>

#include "check.h"

#define THROWS(Type, words, ...) check(throws<Type>(words, [&] { __VA_ARGS__; }), #__VA_ARGS__, __FILE__, __LINE__)

#undef RUN
#define RUN(test) run(#test, test)

template <typename Type, typename Body> bool throws(const char *words, Body body) {
    try {
        body();
        printf("  nothing was thrown\n");
    } catch (const std::exception &error) {
        if (dynamic_cast<const Type *>(&error) && strstr(error.what(), words)) return true;
        printf("  %s\n", error.what());
    }
    return false;
}

template <typename Test> void run(const std::string &name, Test test) {
    try {
        test();
    } catch (const std::exception &error) {
        printf("  %s\n", error.what());
        is_failing = true;
    }
    finish(name.c_str());
}
