#include "calls.h"
#include "exchange/exchange.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "syncbn_adapters._native._extension",
    .m_doc = "CPU kernels for batch norm, and an allgather through shared memory.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__extension(void)
{
    prepare_kernels();
    PyObject *module = PyModule_Create(&definition);
    if (module && (prepare_arguments() < 0 || prepare_exchange() < 0 ||
                   PyModule_AddFunctions(module, kernel_functions) < 0 ||
                   PyModule_AddFunctions(module, step_functions) < 0 ||
                   PyModule_AddFunctions(module, recipe_functions) < 0 ||
                   PyModule_AddFunctions(module, tensor_functions) < 0 ||
                   PyModule_AddFunctions(module, exchange_functions) < 0 ||
                   PyModule_AddIntConstant(module, "SLOT_BYTES", SLOT_BYTES) < 0))
        Py_CLEAR(module);
    return module;
}
