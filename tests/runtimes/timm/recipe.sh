# Other people's models and training loops: timm, MONAI, fvcore, Lightning, Accelerate, transformers, Keras and
# mmengine. ONNX is for a recipe, and expecttest for torch's own tests.

system() {
  :
}

build() {
  create_venv
  # timm needs torchvision, which imports only beside the very build of torch that it was made for.
  pip_install torch==2.14.1 torchvision==0.29.1 timm==1.0.32 lightning==2.6.6 accelerate==1.16.0 \
    transformers==5.27.1 monai==1.6.2 fvcore==0.1.5.post20221221 keras==3.16.0 scikit-learn==1.9.1 \
    mmengine-lite==0.10.7 opencv-python-headless==5.1.0.95 matplotlib==3.11.2 \
    onnx==1.24.0 onnxscript==0.7.2 onnxruntime==1.32.0 expecttest==0.3.0
}
